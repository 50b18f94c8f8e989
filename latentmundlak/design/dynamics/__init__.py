"""Which variables form a series, and what their lags carry over."""
