"""The command line: parsing, help, shell completion, and errors as exit statuses."""
