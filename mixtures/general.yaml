# Public datasets with their authors. SNI is Super-NaturalInstructions (Wang et al. 2022).
# A weight is a relative sampling probability, which a dataset's own labels share
# equally with its relabellings. The relabellings and their class names are model-written.
abcd_support: 5  # Chen et al. 2021 (ABCD), ASAPP
argkp_key_points: 4  # Bar-Haim et al. 2020; Friedman et al. 2021 (ArgKP), IBM
argkp_stance: 5  # Bar-Haim et al. 2020; Friedman et al. 2021 (ArgKP), IBM
arxiv_abstracts: 5  # Meng, Shen, Zhang, Han 2019 (WeSHClass); arXiv
davidson_hate:  # Davidson et al. 2017
  weight: 3
  relabel:
    - {abusive: [hate speech, offensive language], harmless: [neither hateful nor offensive]}
    - {rude: [offensive language], not rude: [neither hateful nor offensive]}
dstc11_banking: 2  # Gung et al. 2023 (DSTC11 track 2 / NatCS), Amazon
dstc11_finance: 4  # Gung et al. 2023 (DSTC11 track 2 / NatCS), Amazon
dstc11_insurance: 3  # Gung et al. 2023 (DSTC11 track 2 / NatCS), Amazon
goemotions:  # Demszky et al. 2020 (GoEmotions), Google
  weight: 20
  relabel:
    - # Demszky et al.'s grouping by Ekman's basic emotions
      anger: &anger [anger, annoyance, disapproval]
      disgust: [disgust]
      fear: &fear [fear, nervousness]
      joy: &joy [joy, amusement, excitement, optimism, relief, pride]
      sadness: &sadness [sadness, disappointment, grief, remorse]
      surprise: &surprise [surprise, realization, confusion]
      neutral: [neutral]
    - {angry: *anger, afraid: *fear, happy: *joy, sad: *sadness, surprised: *surprise, other: [neutral, curiosity]}
    - {frustrated: *anger, worried: *fear, cheerful: *joy, unhappy: *sadness, affectionate: [love, caring], thankful: [gratitude]}
    - positive: &positive [admiration, amusement, approval, caring, excitement, gratitude, joy, love, optimism, pride, relief]
      negative: &negative [anger, annoyance, disappointment, disapproval, disgust, embarrassment, fear, grief, sadness]
      neutral: [neutral, realization, curiosity]
    - {good: *positive, bad: *negative}
    - {friendly: [gratitude, caring, admiration, remorse], hostile: [anger, annoyance, disgust], neutral: [neutral]}
    - {praise: [admiration, approval], complaint: [annoyance, disappointment, disapproval], question: [curiosity, confusion], apology: [remorse], thanks: [gratitude], wish: [desire]}
medquad_answer_type: 3  # Ben Abacha and Demner-Fushman 2019 (MedQuAD)
mmlu_subjects: 6  # Hendrycks et al. 2021 (MMLU); Wang et al. 2024 (MMLU-Pro)
sgd_intents: 5  # Rastogi et al. 2020 (Schema-Guided Dialogue), Google
sib200_en:  # Adelani et al. 2024 (SIB-200)
  weight: 4
  relabel:
    - {medicine: [health], tech: [science and technology], sport: [sports], tourism: [travel], arts and media: [entertainment], government: [politics], places: [geography]}
sni_advice: 1.5  # SNI, from help!_need_advice_on_identifying_advice
sni_craigslist_items: 1  # SNI, from craigslist_bargains
sni_crows_bias_type: 1.5  # SNI, from crows_pairs
sni_debate_sentence_type:  # SNI, from ddo
  weight: 2
  relabel:
    - {fact: [fact], opinion: [value]}
sni_food_review_stars:  # SNI, from amazon_fine_food_reviews
  weight: 12
  relabel:
    - {positive: &high [positive, very positive], negative: &low [negative, very negative]}
    - {positive: *high, neutral: [neutral], negative: *low}
    - {satisfied: *high, dissatisfied: *low}
    - {awful: [very negative], poor: [negative], okay: [neutral], nice: [positive], excellent: [very positive]}
sni_hatexplain: 1.5  # SNI, from hatexplain
sni_hatexplain_target: 1  # SNI, from hatexplain
sni_hope_speech: 1  # SNI, from hope_edi
sni_jigsaw_identity_attack: 1  # SNI, from jigsaw
sni_jigsaw_insult:  # SNI, from jigsaw
  weight: 2
  relabel:
    - {insulting: [insult], respectful: [non-insult]}
sni_jigsaw_threat: 1  # SNI, from jigsaw
sni_jigsaw_toxic:  # SNI, from jigsaw
  weight: 2
  relabel:
    - {inappropriate: [toxic], not inappropriate: [non-toxic]}
sni_math_question_type: 1  # SNI, from mathmatics_dataset
sni_overruling: 1  # SNI, from overruling
sni_poem_sentiment: 1.5  # SNI, from poem_sentiment
sni_stereoset_type: 1  # SNI, from stereoset
sni_wikihow_topics: 1.5  # SNI, from open_pi
snips: 1.5  # Coucke et al. 2018; copy by Stefan Larson
