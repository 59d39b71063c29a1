"""The losses on a prediction: against labels, and against a teacher."""
