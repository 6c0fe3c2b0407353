"""Reading users' own loaders so that they give the same batches again from any position."""
