"""The columns of the three int32 tables that the host and the kernels share. Floats are stored as bits."""

# A step's inputs: an entry for each token, decodes first. A sequence that verifies drafts has several.
TOKEN = 0  # For a decode, the device fills in this and the next three.
POSITION = 1  # For RoPE alone. With M-RoPE, an image's tokens share one, and the text goes on from there.
SLOT_MAPPING = 2  # page * page size + offset: where its KV goes.
NEXT_TOKEN = 3
ROW = 4
OFFSET = 5  # A decode's position, counted from its row's LENGTH.
PAGE_INDEX = 6  # A decode's newest page, and its index among the row's pages.
PAGE = 7
MASK = 8  # Which of the step's masks applies, or -1.
ADAPTER = 9  # One more than its LoRA slot, or 0.
IMAGE = 10  # Where the images' table has its embedding, or 0.
WINDOW_SLOT_MAPPING = 11  # As SLOT_MAPPING and PAGE, in a window group.
WINDOW_PAGE = 12
GRID = 13  # Three columns, which M-RoPE adds to POSITION: an image token's frame (always 0), row and column.
INPUT_WIDTH = 16
SLOT_MAPPING_OF = (SLOT_MAPPING, WINDOW_SLOT_MAPPING)  # By the kind of KV group.
PAGE_OF = (PAGE, WINDOW_PAGE)

# The rows: one for each sequence that decodes. Once a row is loaded, only the device knows its length.
LENGTH = 0  # Tokens with KV, which is also the position of the newest token.
LAST = 1  # No position goes beyond this one, whose KV nobody needs. 0 in the row that pads a batch.
STATE = 2  # The page of its recurrent state.
SEED_LOW = 3
SEED_HIGH = 4
TOP_K = 5
PENALIZED = 6
BIASED = 7
TEMPERATURE = 8  # Floats, from here to PENDING.
TOP_P = 9
MIN_P = 10
PRESENCE = 11
FREQUENCY = 12
REPETITION = 13
PENDING = 14  # The tokens that its last step kept. Its state has yet to take them in.
START = 15  # Its LENGTH when it was loaded.
ROPE_SHIFT = 16  # What a decode's POSITION has more than its position. Images with M-RoPE make it negative.
TOKENS = 32  # A ring by position: the latest tokens, and after them the drafts, or -1 for none.
RING = 32
PAGES = 64  # The page table, and then any window group's, fill the rest of the row.

# A step's results: an entry for each token of the inputs.
SAMPLED = 0  # -1 if no token had a finite score.
LOGPROB = 1
TOP_IDS = 2
TOP_LOGPROBS = 22
KEPT = 42  # At a sequence's first token: how many of its tokens count, and its drafts for the next step.
DRAFTS = 43
RESULT_WIDTH = 58
