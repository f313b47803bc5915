"""A reader for each `quant_method`. What twin8 cannot honour is an error."""
