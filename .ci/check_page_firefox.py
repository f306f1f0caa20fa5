"""A short pass in Firefox: each view, and each thing that the page asks of a browser."""

import busy_hub
import check_page
from check_page import busy, check_view
from page_owner import PHONE, owner, tab

__all__ = ["busy", "owner", "tab"]

BROWSER = "firefox"

test_acting = check_page.test_a_double_click_acts_once
test_files = check_page.test_a_file_is_read_compared_and_downloaded
test_back = check_page.test_back_returns_to_the_same_message_and_link_whatever_came_since
test_right_to_left = check_page.test_right_to_left_prose_reads_in_order_and_moves_nothing_in_code


def test_every_view_shows_the_hub_and_fits_a_phone(busy, owner):
    owner.page.set_viewport_size(PHONE)
    owner.visit(busy)
    for view in busy_hub.VIEWS:
        check_view(owner, view)
