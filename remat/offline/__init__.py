"""Plans a step without running it: from a model traced on fake tensors, or from captured graphs.

A trace is a step as plain graphs. It depends on neither the budget, the optimizer, the loop nor the number of cards, so
one trace answers many questions.
"""
