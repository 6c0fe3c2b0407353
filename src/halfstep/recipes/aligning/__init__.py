"""What ``halfstep align`` does with a model: from a recording and its text to segments."""
