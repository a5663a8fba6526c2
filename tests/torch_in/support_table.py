def support_table(o):
    return ""
