import pytest

from bcn_keras.common.errors import UserError
from bcn_keras.season.count_divisions import assign_parts
from tests.readers.exports import labels, listed, records, table
from tests.readers.reading import read, write

OCCURRENCES = table(
    "gbifID occurrenceRemarks eventDate family genus species scientificName "
    "identificationVerificationStatus",
    '501,"Near the mill,2024-05-01,Sittidae,Sitta,Sitta europaea,Sitta europaea L.,',
    '502.0,5" long,2024-06-02,Paridae,Parus,Parus major,Parus major L.,',
    "503,,2024-06-03,Paridae,Parus,,Parus L.,",
    "504,,2024-06-04,Paridae,Parus,Parus major,Parus major L.,PredictedByMachine",
    "505,No photo,2024-06-05,Paridae,Parus,Parus major,Parus major L.,",
    separator="\t",
)
MEDIA = table(
    "gbifID type identifier",
    *(
        f"{key},StillImage,https://host.test/photos/{i}/original.jpg"
        for i, key in enumerate([501, 501, 502, 503, 504], start=71)
    ),
    separator="\t",
)
META = """<archive xmlns="http://rs.tdwg.org/dwc/text/">
<core rowType="http://rs.tdwg.org/dwc/terms/Occurrence" fieldsTerminatedBy=",">
<files><location>core.csv</location></files><id index="0"/>
<field index="0" term="http://rs.tdwg.org/dwc/terms/occurrenceID"/>
<field index="1" term="http://rs.tdwg.org/dwc/terms/scientificName"/></core>
<extension rowType="http://rs.gbif.org/terms/1.0/Multimedia" fieldsTerminatedBy="\\t"
fieldsEnclosedBy=""><files><location>image.txt</location></files><coreid index="1"/>
<field index="0" term="http://purl.org/dc/terms/identifier"/></extension></archive>"""


@pytest.mark.parametrize("part", ["", "occurrence.txt", "multimedia.txt"])
@pytest.mark.parametrize(
    "stored",
    [
        "501_1 501_2 502 503 504",
        "501/a 501/b 502/a 503/a 504/a",
        "71 72 73 74 75",
        "71/original 72/original 73/original 74/original 75/original",
    ],
)
def test_a_download_from_gbif(tmp_path, stored, part):
    files = {"occurrence.txt": OCCURRENCES, "multimedia.txt": MEDIA, "verbatim.txt": OCCURRENCES}
    write(tmp_path, [f"images/{name}.jpg" for name in stored.split()], files)
    assert [(x.label, x.lineage[-1], x.group) for x in records(tmp_path / part)] == [
        *[("Sitta europaea", "Sitta", "501")] * 2,
        ("Parus major", "Parus", "502"),
    ]
    months = assign_parts(listed(tmp_path / part), ["month"], [])
    assert months == [("2024-05",)] * 2 + [("2024-06",)] * 3


@pytest.mark.parametrize("part", ["", "meta.xml", "core.csv"])
def test_an_archive_whose_columns_only_its_descriptor_names(tmp_path, part):
    files = {
        "meta.xml": META,
        "core.csv": 'a,"Sitta europaea, L."\nb,Parus major\n',
        "image.txt": "https://host.test/x.jpg\ta\nhttps://host.test/y.jpg\tb\n",
    }
    found = labels(write(tmp_path, ["x.jpg", "y.jpg"], files) / part)
    assert found == {"x.jpg": "Sitta europaea, L.", "y.jpg": "Parus major"}


def test_without_its_pictures_it_says_how_to_name_them(tmp_path):
    with pytest.raises(UserError, match=r"Download each as GBIFID\.jpg"):
        read(write(tmp_path, [], {"occurrence.txt": OCCURRENCES}) / "occurrence.txt")


def test_class_folders_that_say_otherwise_are_a_question(tmp_path, caplog):
    write(
        tmp_path, ["nuthatch/501.jpg", "tit/502.jpg", "tit/x.jpg"], {"occurrence.txt": OCCURRENCES}
    )
    with pytest.raises(UserError, match=r"species +gives Parus major.*\n.*depth=1 +gives nuthatch"):
        read(tmp_path)
    assert labels(tmp_path, label_column="species")["502.jpg"] == "Parus major"
    assert "given them a label: tit/x.jpg" in caplog.text


def test_a_table_with_its_own_paths_goes_by_them(tmp_path):
    write(tmp_path, ["nuthatch/501.jpg", "tit/502.jpg"])
    own = table("gbifID file species", "1,nuthatch/501.jpg,Sitta", "2,tit/502.jpg,Parus")
    write(tmp_path, [], {"own.csv": own})
    assert labels(tmp_path / "own.csv") == {"501.jpg": "Sitta", "502.jpg": "Parus"}


EVENT_META = """<archive xmlns="http://rs.tdwg.org/dwc/text/">
<core rowType="http://rs.tdwg.org/dwc/terms/Event"><files><location>event.txt</location></files>
</core><extension rowType="http://rs.tdwg.org/dwc/terms/Occurrence">
<files><location>occurrence.txt</location></files></extension></archive>"""


@pytest.mark.parametrize("stored", ["o1 o2 o3 o4 o5", "a b c d e"])
def test_an_events_occurrences_stay_apart_and_only_accepted_presences_count(tmp_path, stored):
    occurrences = ["e1,o1,Sitta europaea,,", "e1,o2,Parus major,present,", "e2,o3,Parus major,,"]
    occurrences += ["e2,o4,Picus major,ABSENT,", "e2,o5,Picus major,,Rejected"]
    media = [
        f"{','.join(row.split(',')[:2])},https://host.test/{name}.jpg"
        for row, name in zip(occurrences, "abcde", strict=True)
    ]
    header = "id occurrenceID scientificName occurrenceStatus identificationVerificationStatus"
    files = {
        "meta.xml": EVENT_META,
        "event.txt": table("id eventDate", "e1,2024-05-01", "e2,2024-06-01", separator="\t"),
        "occurrence.txt": table(header, *occurrences, separator="\t"),
        "multimedia.txt": table("id occurrenceID identifier", *media, separator="\t"),
    }
    found = records(write(tmp_path, [f"{name}.jpg" for name in stored.split()], files))
    assert [(x.label, x.group, dict(x.columns)["time"]) for x in found] == [
        ("Sitta europaea", "e1", "2024-05-01"),
        ("Parus major", "e1", "2024-05-01"),
        ("Parus major", "e2", "2024-06-01"),
    ]
