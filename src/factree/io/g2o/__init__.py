"""g2o's text, and the formats that share its records: TORO, iSAM and PyFactorGraph."""
