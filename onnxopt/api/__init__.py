"""One function for each command. The commands are thin shells around these, and `onnxopt` exports them."""
