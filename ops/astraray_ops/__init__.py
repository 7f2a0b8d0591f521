"""The command line, the daemons' shells and the local fleet."""
