"""From what transformers says about a mask to the sequences that twin8's attention takes."""
