"""The FlatBuffers format of the RTen engine, to and from the IR."""
