"""One module per `stepcredit` subcommand, each with `add_arguments` and `run`."""
