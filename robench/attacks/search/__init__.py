"""The search of copies of the simulator for the worst episode, under any threat that an adversary steers."""
