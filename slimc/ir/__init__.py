"""The intermediate representation: graphs, their operators, channel groups and quantization."""
