from airflow_incload.engines.mysql.types import parse


def test_values_are_checked_on_their_way_into_a_narrower_character_set():
    wide, narrow = parse("varchar(10)", "utf8mb4_bin"), parse("varchar(10)", "latin1_bin")
    assert (wide.same_as(narrow), narrow.same_as(wide), narrow.same_as(narrow)) == (False, True, True)
