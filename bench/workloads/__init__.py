"""These are the models, batches and jobs that the suites measure and the tests train."""
