"""The columns of the three int32 tables that the host and the kernels share. Floats are stored as bits."""

# A step's inputs: a line for each token, decodes first.
TOKEN = 0  # For a decode, the device fills in this and the next two.
POSITION = 1
PLACE = 2  # page * page size + offset: where its KV goes.
ROW = 3
PAGE_INDEX = 4  # A decode's newest page, and its index among the row's pages.
PAGE = 5
MASK = 6  # Which of the step's masks applies, or -1.
NEXT_TOKEN = 7  # For a prompt token whose successor's logprob is wanted.
INPUT_WIDTH = 8

# The rows: a line for each sequence that decodes. After a row is loaded, only the device knows the first two.
LENGTH = 0  # Tokens with KV, which is also the position of LAST_TOKEN.
LAST_TOKEN = 1
STRIDE = 2  # What a step adds to LENGTH: 0 in the row that pads a batch.
SEED_LOW = 3
SEED_HIGH = 4
TOP_K = 5
PENALIZED = 6
BIASED = 7
TEMPERATURE = 8  # Floats, from here to PAGES.
TOP_P = 9
MIN_P = 10
PRESENCE = 11
FREQUENCY = 12
REPETITION = 13
PAGES = 16  # The page table fills the rest of the line.

# A step's results: a line for each line of inputs.
SAMPLED = 0  # -1 if no token had a finite score.
LOGPROB = 1
TOP_IDS = 2
TOP_LOGPROBS = 22
RESULT_WIDTH = 42
