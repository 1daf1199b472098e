//! GGUF and safetensors reading, model descriptions, tokenizer, chat template and reply parser.
