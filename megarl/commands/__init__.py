"""One module for each command. Each imports heavy libraries only after its checks."""
