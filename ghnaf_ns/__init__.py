"""GH-NAF: sparse-view CT reconstruction with a hash-level-attended neural attenuation field."""
