"""What runs next, and on how many threads: lanes, a policy and a dispatcher."""
