"""Text generation beside onnxruntime-genai and llama.cpp. See README.md in this folder."""
