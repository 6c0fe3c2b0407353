"""The ``conformer-mmi`` recipe: lattice-free MMI over phones, decoded to words by beam search."""
