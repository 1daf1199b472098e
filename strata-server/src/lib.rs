//! OpenAI and Anthropic HTTP APIs for the Strata engine.
