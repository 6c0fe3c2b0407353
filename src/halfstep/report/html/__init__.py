"""The report as one HTML page.

Each module in ``sections`` computes a view: typed data with all that its part of the page shows.
A file in ``templates`` lays the view out. ``page`` lists the sections, and ``rendering`` fills in
the templates and embeds the style sheet and the script from ``static``.
"""
