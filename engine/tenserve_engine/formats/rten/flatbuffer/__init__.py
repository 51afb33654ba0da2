"""The part of FlatBuffers that the format uses, driven by a description of its tables.

The `flatbuffers` package checks nothing that it reads and builds a whole buffer in memory. This
decodes untrusted bytes at a bounded cost, and encodes weights as a stream.
"""
