"""Find the sentence that best answers a question, by comparing embeddings."""

import sys

import iron.llm

SENTENCES = [
    "An NPU is a grid of small cores that multiply matrices with little power.",
    "Sourdough rises slowly, as wild yeast works through the flour.",
    "The Danube flows through ten countries on its way to the Black Sea.",
]
QUESTION = "Which chip runs neural networks efficiently?"

encoder = iron.llm.load_encoder(sys.argv[1] if sys.argv[1:] else "sentence-transformers/all-MiniLM-L6-v2")
# These vectors have length 1, so their products are cosines.
scores = encoder.embed(SENTENCES, prompt_name="document") @ encoder.embed(QUESTION, prompt_name="query")
for score, sentence in sorted(zip(scores, SENTENCES, strict=True), reverse=True):
    print(f"{score:5.2f}  {sentence}")
