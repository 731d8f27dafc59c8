"""The command line: options in, one API call, a table or JSON out."""
