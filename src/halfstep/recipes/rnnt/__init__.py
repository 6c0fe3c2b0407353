"""The ``conformer-rnnt`` recipe: a transducer with a stateless predictor and a CTC head."""
