"""The files of a case that are for people and other programs: report, viewer data, transforms and tables."""
