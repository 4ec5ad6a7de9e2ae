"""Makes photos that carry XMP keywords."""

from PIL import Image

SPACES = (
    'xmlns:dc="http://purl.org/dc/elements/1.1/" xmlns:lr="http://ns.adobe.com/lightroom/1.0/" '
    'xmlns:digiKam="http://www.digikam.org/ns/1.0/" xmlns:ps="http://ns.adobe.com/photoshop/1.0/"'
)
KINDS = ["birds|heron", "mammals|stoat", "mammals|vole"] * 2
RIGHT = {f"{i}.jpg": kind.partition("|")[2] for i, kind in enumerate(KINDS)}


def packet(*keywords, tree="lr:hierarchicalSubject", attributes=""):
    def listing(name, items):
        return (
            f"<{name}><rdf:Bag>{''.join(f'<rdf:li>{x}</rdf:li>' for x in items)}</rdf:Bag></{name}>"
        )

    flat = listing("dc:subject", [name for each in keywords for name in each.split("|")])
    nested = listing(tree, [x.replace("|", "/") if "digiKam" in tree else x for x in keywords])
    return (
        '<x:xmpmeta xmlns:x="adobe:ns:meta/">'
        '<rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#">'
        f"<rdf:Description {SPACES} {attributes}>{flat}{nested}</rdf:Description>"
        "</rdf:RDF></x:xmpmeta>"
    )


def photo(path, xmp=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", (4, 4)).save(path, xmp=xmp.encode())
    return path


def album(folder, keywords, place=lambda i: ""):
    for i, own in enumerate(keywords):
        photo(folder / place(i) / f"{i}.jpg", packet(*own.split(",")))
    return folder
