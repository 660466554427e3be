"""Training of a student and its EMA teacher."""
