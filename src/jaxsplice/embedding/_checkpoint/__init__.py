"""Tables on disk.

A checkpoint is a folder with one safetensors file for each shard, and a manifest that holds the
table's settings and each file's checksum. `save` writes one and `load` reads it. `tfra` reads the
files of TensorFlow Recommenders Addons.
"""
