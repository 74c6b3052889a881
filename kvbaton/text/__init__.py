"""Between text and tokens: tokenizer, chat template, detokenizer, stop strings, grammars, tool calls."""
