"""The models, batches and jobs that are measured."""
