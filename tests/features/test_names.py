import dataclasses

import pytest

from bcn_keras.features.names import caption, class_vectors
from bcn_keras.models.backbones import describe


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("003.Ivory_Gull", "ivory gull"),
        ("Fruit/Apple/Pink-Lady", "pink lady apple"),
        ("Packages/Milk/Arla-Standard-Milk", "arla standard milk"),
        ("RedWingedBlackbird", "red winged blackbird"),
        ("BMW 3 Series Sedan 2012", "bmw 3 series sedan 2012"),
        ("737-300", "737 300"),
    ],
)
def test_a_name_becomes_words(name, words):
    assert caption(name) == f"a photo of a {words}."


def test_a_description_takes_the_place_of_a_name(tiny_siglip):
    described, named = class_vectors(
        describe(tiny_siglip), ["x17", "Red"], ["a photo of a red.", ""]
    )
    assert described == pytest.approx(named, abs=1e-6)


def test_a_damaged_vector_is_made_again(tiny_siglip, empty_cache):
    spec = describe(tiny_siglip)
    spec = dataclasses.replace(spec, weights=dataclasses.replace(spec.weights, revision="1"))
    expected = class_vectors(spec, ["red"])
    [file] = empty_cache.glob("names/*/*")
    file.write_bytes(bytes(8) + file.read_bytes()[8:])
    assert class_vectors(spec, ["red"]) == pytest.approx(expected)
