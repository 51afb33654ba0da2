import numpy as np
import pytest

from tenserve_engine import EngineError, load
from tests.support.oracle import Case, assert_agrees_with_onnxruntime

SENTENCES = np.array([["naïve cats, a dog", ""], ["x;yy;;zzz 青空", "ab abc"]], object)
WORDS = np.array(["Straße", "ÉA", "İAΣ", "The", ""], object)
NUMBERS = np.random.default_rng(0).integers(0, 4, (3, 12))


def tokenizer(x=SENTENCES, **attributes):
    defaults = {"mark": 0, "mincharnum": 1, "pad_value": "#"}
    return Case("Tokenizer", [x], defaults | attributes, 1, "com.microsoft")


def normalizer(x=WORDS, **attributes):
    return Case("StringNormalizer", [x], {"locale": "C.UTF-8", **attributes})


def ngrams(x=NUMBERS, **changes):
    attributes = {
        "mode": "TF",
        "min_gram_length": 1,
        "max_gram_length": 3,
        "max_skip_count": 0,
        "pool_int64s": [2, 0, 0, 1, 1, 1, 2, 0, 0, 1, 2, 1, 1, 0],
        "ngram_counts": [0, 2, 8],
        "ngram_indexes": [6, 0, 1, 2, 4, 3, 5],
        "weights": [0.5, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0],
    }
    return Case("TfIdfVectorizer", [x], attributes | changes)


CASES = {
    "concat-broadcasts": Case("StringConcat", [SENTENCES, WORDS[:2]]),
    "concat-scalars": Case("StringConcat", [np.array("a", object), np.array("é", object)]),
    "split-on-spaces": Case("StringSplit", [SENTENCES], outputs=2),
    "split-twice": Case("StringSplit", [SENTENCES], {"delimiter": ";", "maxsplit": 2}, outputs=2),
    "split-once": Case("StringSplit", [np.array([" a b  c "], object)], {"maxsplit": 1}, outputs=2),
    "upper": normalizer(case_change_action="UPPER", stopwords=["the", "éa"]),
    "lower": normalizer(WORDS[None], case_change_action="LOWER"),
    "case-sensitive": normalizer(stopwords=["the", "ÉA"], is_case_sensitive=1),
    "only-stopwords": normalizer(WORDS[3:4], stopwords=["the"]),
    "word-class-is-ascii": Case("RegexFullMatch", [WORDS], {"pattern": r"\w*"}),
    "unicode-class": Case("RegexFullMatch", [WORDS], {"pattern": r"\p{Lu}+|[[:alpha:]]{3}"}),
    "no-backtracking": Case(
        "RegexFullMatch", [np.array(["a" * 99], object)], {"pattern": "(a+)+b"}
    ),
    "longest-token": tokenizer(tokenexp="a|ab|abc"),
    "long-tokens": tokenizer(tokenexp=r"(\pL)+", mincharnum=2, mark=1),
    "separators": tokenizer(separators=[" ", "[;,]"], mincharnum=2),
    "characters": tokenizer(separators=[""], mark=1),
    "no-tokens": tokenizer(tokenexp="q", mark=1),
    **{
        f"ngrams-{mode}-{skips}": ngrams(mode=mode, max_skip_count=skips)
        for mode in ("TF", "IDF", "TFIDF")
        for skips in (0, 2, 50)
    },
    "ngrams-of-one-length": ngrams(NUMBERS[0], min_gram_length=2, max_gram_length=2),
    "ngrams-of-short-rows": ngrams(NUMBERS[:, :2]),
    "ngrams-of-nothing": ngrams(NUMBERS[:, :0]),
}


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_agrees_with_onnxruntime(case):
    assert_agrees_with_onnxruntime(case.model, case.feeds)


REFUSALS = {
    "not an RE2 regular expression": Case("RegexFullMatch", [WORDS], {"pattern": "(?<=a)b"}),
    r"shape \[C\] or \[1, C\]": normalizer(SENTENCES),
    "locale 'tr_TR'": normalizer(locale="tr_TR"),
    "either separators or tokenexp": tokenizer(),
    "does not divide the pool": ngrams(ngram_counts=[0, 3, 8]),
    "must be integers": ngrams(WORDS),
}


@pytest.mark.parametrize("reason", REFUSALS)
def test_refuses(reason):
    case = REFUSALS[reason]
    with pytest.raises(EngineError, match=reason):
        load(case.model).run(case.feeds)
