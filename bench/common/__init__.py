"""What several benchmarks share: models, parallel plans, and worker processes."""
