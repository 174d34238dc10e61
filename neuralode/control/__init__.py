"""The loops, branches and maps that users call, over their own functions and trees."""
