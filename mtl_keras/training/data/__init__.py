"""From what users pass to `fit`, to batches with checked labels."""
