"""The total effect without a model of recurrences or frailty."""
