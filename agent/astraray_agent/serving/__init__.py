"""What a head does with requests: which it takes, in what order they run, and what it tells the routers."""
