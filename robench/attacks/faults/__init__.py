"""The adversary of those faults that leave a choice: bias, error, sparse, action_attack and push."""
