"""What follows a fit: covariances, intervals and the report."""
