"""GGUF, the files of llama.cpp.

`header` and `tensors` read any such file, and `blocks` moves codes between ggml's layouts and ours.
`families`, `hyperparameters` and `vocabulary` say how llama.cpp spells a transformers model, in
both directions. `reading` and `writing` apply them.

The gguf package supplies the types, the names and the writer. It is imported only when needed.
"""
