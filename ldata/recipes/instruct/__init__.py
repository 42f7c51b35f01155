"""`+data=instruct`: instruction and chat tuning."""
