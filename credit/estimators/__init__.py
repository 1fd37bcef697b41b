"""One file per estimator. `stepcredit.credit.table` lists them."""
