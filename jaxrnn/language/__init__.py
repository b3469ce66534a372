"""Language models: text to ids, the probability of a sequence, and decoding, for any cell from ids to logits."""

from jaxrnn.language.beams import Beams, beam_search
from jaxrnn.language.sampling import Generated, generate
from jaxrnn.language.scoring import log_prob, perplexity
from jaxrnn.language.vocabulary import Vocabulary

__all__ = ["Beams", "Generated", "Vocabulary", "beam_search", "generate", "log_prob", "perplexity"]
