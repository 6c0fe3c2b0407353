"""Reading the files that hold many clips, here or on a server: tar, Parquet and Arrow.

``clips`` gives one clip's bytes. ``data/corpus/sharded`` makes corpora of such files.
"""
